# Replicas that share KV pages through store.yaml, so any of them can continue any conversation.
# First push the image to your registry and name it below, and make the key (add hf-token=TOKEN for a gated model):
#   kubectl create secret generic spillgate --from-literal=api-key=KEY
apiVersion: apps/v1
kind: StatefulSet # each replica keeps its model and compiled kernels, on a volume that any cluster can provide
metadata:
  name: spillgate
spec:
  serviceName: spillgate
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spillgate}
  template:
    metadata:
      labels: {app: spillgate, job: spillgate} # see monitoring.yaml
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 105 # the sleep, the drain, and 30 s to flush pages to the store
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=32K
            - --kv-offloading-size=24
            - --shutdown-timeout=60
            - --kv-store-url=valkey://:$(STORE_PASSWORD)@kv-store
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: spillgate, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: spillgate, key: hf-token, optional: true}
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: kv-store, key: password}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          startupProbe: # half an hour, for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: # proxies learn that the pod is leaving before it starts to refuse work
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: spillgate
spec:
  selector: {app: spillgate}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spillgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: spillgate}
