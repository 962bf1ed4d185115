{{- if .Values.scaling -}}
# Apart from the front door's Service, which may be opened to the world.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admin
spec:
  selector: {app.kubernetes.io/name: {{ .Release.Name }}}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ .Release.Name }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ include "stoker.secret" . }}, key: admin-token}
{{- end }}
{{- $engines := include "stoker.engines" . | fromYaml }}
{{- range $name, $_ := .Values.scaling }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ quote $name }}
spec:
  scaleTargetRef: {name: {{ quote $name }}}
  minReplicaCount: {{ .min }}
  maxReplicaCount: {{ .max }}
  # The routers already wait before they ask for fewer pods, so KEDA and the HPA add little to that.
  {{- if not .min }}
  pollingInterval: 2
  cooldownPeriod: 30
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 30}
  triggers:
    - type: metrics-api
      # The signal is the number of pods, so each pod's share of it should be 1.
      metricType: AverageValue
      metadata:
        url: {{ printf "http://%s-admin.%s.svc:8081%s" $.Release.Name $.Release.Namespace (include "stoker.signal" (list . (get $engines $name | default dict))) | quote }}
        valueLocation: wanted
        targetValue: "1"
        authMode: bearer
      authenticationRef: {name: {{ $.Release.Name }}}
{{- end }}
