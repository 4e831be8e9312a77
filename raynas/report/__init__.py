"""A run as a page: served live by `raynas watch`, and written to `report.html`."""
