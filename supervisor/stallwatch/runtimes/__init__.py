"""Where a job runs, behind one small interface."""
