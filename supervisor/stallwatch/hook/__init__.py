"""The start-up hook that runs inside the job's Python: standard library only, Python 3.8 and later."""
