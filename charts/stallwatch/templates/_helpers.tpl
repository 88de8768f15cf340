{{- define "stallwatch.name" -}}
{{- ternary .Release.Name (printf "%s-stallwatch" .Release.Name) (contains "stallwatch" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* For what lies outside the release's namespace. */}}
{{- define "stallwatch.globalName" -}}
{{ include "stallwatch.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{- define "stallwatch.selector" -}}
app.kubernetes.io/name: stallwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "stallwatch.labels" -}}
{{ include "stallwatch.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "stallwatch.namespaceSelector" -}}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .Values.namespaces }}}
{{- end -}}

{{/* What all the webhooks share. Takes the root, the token and the authority's certificate. */}}
{{- define "stallwatch.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Ignore
timeoutSeconds: 5
clientConfig:
  service:
    name: {{ include "stallwatch.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
    path: /{{ b64dec .token }}
  {{- with .authority }}
  caBundle: {{ . }}
  {{- end }}
{{ include "stallwatch.namespaceSelector" .root }}
{{- end -}}
