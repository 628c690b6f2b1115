# The KV pages that the servers of spillgate.yaml or split.yaml share. Without it they serve on, and compute more. First:
#   kubectl create secret generic kv-store --from-literal=password=$(openssl rand -hex 32)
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
          args: # 56 GiB holds 400,000 tokens of Qwen3-8B
            [valkey-server, --save, "", --maxmemory, 56gb, --maxmemory-policy, allkeys-lru, --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: kv-store, key: password}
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
            matchLabels: {job: spillgate}
