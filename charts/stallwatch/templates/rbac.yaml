{{- $_ := required "name the namespaces to supervise: --set 'namespaces={NAME,...}'" (join "" .Values.namespaces) }}
{{- range .Values.namespaces }}
---
# A pod may have any service account, so all of the namespace's get these rights, and the training code with them.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "stallwatch.globalName" $ }}
  namespace: {{ quote . }}
  labels: {{- include "stallwatch.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [stallwatch.internal], resources: [stallwatchruns], verbs: [get, create, update, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [get]}
  {{- if $.Values.limits.deletePods }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "stallwatch.globalName" $ }}
  namespace: {{ quote . }}
  labels: {{- include "stallwatch.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "stallwatch.globalName" $ }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:{{ . }}"}
{{- end }}
---
# Whoever may view a namespace may read its reports, and whoever may edit it may delete them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stallwatch.globalName" . }}.view
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [stallwatch.internal], resources: [stallwatchruns], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stallwatch.globalName" . }}.edit
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [stallwatch.internal], resources: [stallwatchruns], verbs: [delete, deletecollection]}
