"""Whether JSON data from a run directory has the form that raynas wrote it in.

jsonschema would take a minute over a long journal.
"""

from typing import Any

NUMBER = (int, float)


def fits(value: Any, form: Any) -> bool:
    """A form is a type, None, a tuple of alternatives, `[form]`, `{str: form}`, or a dict of
    fields, in which an optional one ends with `?`."""
    if type(value) is form or value is form:
        return True
    if type(form) is tuple:
        return type(value) in form or any(fits(value, option) for option in form)
    if type(value) is not type(form):
        return False
    if type(form) is list:
        return all(fits(item, form[0]) for item in value)
    if str in form:
        return all(fits(item, form[str]) for item in value.values())
    for name, inner in form.items():
        key = name.removesuffix("?")
        if not (fits(value[key], inner) if key in value else key != name):
            return False
    return True
