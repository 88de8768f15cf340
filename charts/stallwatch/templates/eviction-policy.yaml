{{- if .Values.limits.deletePods }}
# RBAC cannot say "only itself". An account that may delete the pod anyway is left alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "stallwatch.globalName" . }}
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "stallwatch.namespaceSelector" . | nindent 4 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: has-the-right-from-stallwatch
      expression: "('system:serviceaccounts:' + request.namespace) in request.userInfo.groups"
  validations:
    - message: a pod may evict only itself
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]) == [request.name] ||
        authorizer.group('').resource('pods').namespace(request.namespace).name(request.name).check('delete').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "stallwatch.globalName" . }}
  labels: {{- include "stallwatch.labels" . | nindent 4 }}
spec:
  policyName: {{ include "stallwatch.globalName" . }}
  validationActions: [Deny]
{{- end }}
