image:
  repository: ""  # required: where you pushed the image that the Dockerfile builds
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names, which must exist in this namespace and in each supervised one

# Required: the namespaces whose labelled pods are supervised. They must exist.
namespaces: []

# The policy that every job starts from. A namespace's ConfigMap and a pod's annotation go on top of it.
policy: {}

# What those two may ask for.
limits:
  commands: false  # rules with `do: run`, and checkpoints.command
  notify: []  # prefixes of notification URLs
  deletePods: false  # rules with `do: requeue`, by which a pod evicts itself

# false: watch every pod from outside, and leave its command as it is.
wrap: true

# Of the containers that are added to a pod.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {cpu: 500m, memory: 256Mi}

webhook:
  enabled: true  # false: install only the rights and the resource type, for `stallwatch inject`
  replicas: 2
  certManager: false  # true: cert-manager issues and renews the certificate
