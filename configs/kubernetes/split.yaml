# Prefill and decode servers behind vllm-router, with a store that they share. Scale each Deployment by itself.
# First push two images to your registry and name them below: Spillgate's, and one with `pip install vllm-router`. Then:
#   kubectl create secret generic spillgate-kv --from-literal=secret=$(openssl rand -hex 32)
# The router checks no key, so only pods labelled spillgate-client=true, such as your gateway, may call it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app: spillgate-prefill}
  template:
    metadata:
      labels: {app: spillgate-prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 105
      automountServiceAccountToken: false
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=32K
            - --kv-offloading-size=24
            - --shutdown-timeout=60
            - --kv-store-url=valkey://kv-store
            - '--kv-transfer-config={}'
          env:
            - name: SPILLGATE_KV_SECRET
              valueFrom:
                secretKeyRef: {name: spillgate-kv, key: secret}
          resources:
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  selector:
    matchLabels: {app: spillgate-decode}
  template:
    metadata:
      labels: {app: spillgate-decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 105
      automountServiceAccountToken: false
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=32K
            - --kv-offloading-size=24
            - --shutdown-timeout=60
            - --kv-store-url=valkey://kv-store
            - '--kv-transfer-config={"peers": ["prefill"]}'
          env:
            - name: SPILLGATE_KV_SECRET
              valueFrom:
                secretKeyRef: {name: spillgate-kv, key: secret}
          resources:
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill # the name stands for the addresses of all prefill pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a pod that is leaving still holds pages
  selector: {app: spillgate-prefill}
  ports:
    - {name: kv, port: 5600}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kv-store
spec:
  selector:
    matchLabels: {app: kv-store}
  template:
    metadata:
      labels: {app: kv-store}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: valkey/valkey:9
          args: [valkey-server, --save, "", --maxmemory, 56gb, --maxmemory-policy, allkeys-lru]
          resources:
            limits: {memory: 64Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kv-store
spec:
  selector: {app: kv-store}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # pages reveal the prompts that made them
metadata:
  name: spillgate-kv
spec:
  podSelector:
    matchLabels: {app: kv-store}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [spillgate-prefill, spillgate-decode]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spillgate-api
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [router, spillgate-prefill, spillgate-decode]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {spillgate-client: "true"} # give it to Prometheus too
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [router, spillgate-prefill, spillgate-decode]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      serviceAccountName: router
      containers:
        - name: router
          image: vllm-router:0.1.17
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector=app=spillgate-prefill
            - --decode-selector=app=spillgate-decode
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects:
  - {kind: ServiceAccount, name: router}
