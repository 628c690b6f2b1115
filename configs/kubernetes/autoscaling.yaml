# Needs KEDA, and a Prometheus that scrapes the pods.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: spillgate
spec:
  scaleTargetRef:
    kind: StatefulSet
    name: spillgate
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # slowly: an empty queue does not show how much room is left
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(avg_over_time(vllm:num_requests_waiting{model_name="Qwen/Qwen3-8B"}[1m]))
        threshold: "8" # waiting choices for each replica
