# /etc/stallwatch/policy.yaml, for `stallwatch daemon`. `stallwatch policy check FILE` validates it.
version: 1
stall:
  # The daemon has no hook in the job, and may meet it in mid-run, so it is given more patience than a wrapper.
  min: 10m
  startup: 30m
daemon:
  action: observe   # once its findings have earned trust: notify, requeue or cancel
  partitions: []    # all jobs in these are watched; elsewhere, those with --comment=stallwatch
