{{- if and .Values.webhook.enabled .Values.webhook.certManager }}
{{- $name := include "stallwatch.name" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
spec:
  secretName: {{ $name }}-tls
  commonName: stallwatch
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {kind: Issuer, name: {{ $name }}}
{{- end }}
