"""The user's own code as a trial: functions, generators, classes and Tune's trainables."""
