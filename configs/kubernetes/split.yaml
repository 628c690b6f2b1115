# Prefill and decode servers behind vllm-router, sharing store.yaml. Scale each kind by itself.
# First push two images to your registry and name them below: Spillgate's, and one with `pip install vllm-router`. Then:
#   kubectl create secret generic spillgate-kv --from-literal=secret=$(openssl rand -hex 32)
# The router checks no key, so only pods labelled spillgate-client=true, such as your gateway, may call it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill
spec:
  serviceName: prefill
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spillgate-prefill}
  template:
    metadata:
      labels: {app: spillgate-prefill, job: spillgate}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 105
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=32K
            - --kv-offloading-size=24
            - --shutdown-timeout=60
            - --kv-store-url=valkey://:$(STORE_PASSWORD)@kv-store
            - '--kv-transfer-config={}'
          env:
            - name: SPILLGATE_KV_SECRET
              valueFrom:
                secretKeyRef: {name: spillgate-kv, key: secret}
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: kv-store, key: password}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decode
spec:
  serviceName: decode
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spillgate-decode}
  template:
    metadata:
      labels: {app: spillgate-decode, job: spillgate}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 105
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: spillgate
          image: spillgate:0.1.0
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=32K
            - --kv-offloading-size=24
            - --shutdown-timeout=60
            - --kv-store-url=valkey://:$(STORE_PASSWORD)@kv-store
            - '--kv-transfer-config={"peers": ["prefill"]}'
          env:
            - name: SPILLGATE_KV_SECRET
              valueFrom:
                secretKeyRef: {name: spillgate-kv, key: secret}
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: kv-store, key: password}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}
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
  name: prefill # the name stands for the addresses of all prefill pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a pod that is leaving still holds pages
  selector: {app: spillgate-prefill}
  ports:
    - {name: kv, port: 5600}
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
            matchLabels: {spillgate-client: "true"}
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [router, spillgate-prefill, spillgate-decode]}
    - from: # or the alerts would report every pod as down
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - {port: http}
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
