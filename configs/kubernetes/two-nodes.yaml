# One model on two nodes of 8 GPUs: a pipeline stage on each, so that only one row a token crosses between them.
# First push the image to your registry and name it below, and make the key (add hf-token=TOKEN for a gated model):
#   kubectl create secret generic spillgate --from-literal=api-key=KEY
# If a rank is lost, both containers end and start again. To update: kubectl delete pod -l app=two-nodes
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: two-nodes
spec:
  serviceName: two-nodes-ranks
  replicas: 2
  podManagementPolicy: Parallel # neither is ready without the other
  updateStrategy: {type: OnDelete} # ranks whose flags differ refuse to start
  selector:
    matchLabels: {app: two-nodes}
  template:
    metadata:
      labels: {app: two-nodes}
    spec:
      terminationGracePeriodSeconds: 105 # the sleep, the drain, and 30 s for the engine to close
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
            - deepseek-ai/DeepSeek-V3.1
            - --tensor-parallel-size=8
            - --pipeline-parallel-size=2
            - --enable-expert-parallel
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=two-nodes-0.two-nodes-ranks
            - --shutdown-timeout=60
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: spillgate, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: spillgate, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          # Only the first pod serves HTTP. The second ends by itself when the first does.
          startupProbe: # two hours, for the download
            exec:
              command:
                - python
                - -c
                - &probe |
                  import http.client, os, sys
                  if os.environ["NODE_RANK"] == "0":
                      connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=4)
                      connection.request("GET", sys.argv[1])
                      sys.exit(connection.getresponse().status != 200)
                - /health
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe:
            exec:
              command: [python, -c, *probe, /health]
            timeoutSeconds: 5
          readinessProbe:
            exec:
              command: [python, -c, *probe, /ready]
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # proxies learn that the pod is leaving before it starts to refuse work
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm} # for NCCL
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 800Gi}
---
apiVersion: v1
kind: Service # gives the pods their names
metadata:
  name: two-nodes-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: two-nodes}
---
apiVersion: v1
kind: Service
metadata:
  name: two-nodes
spec:
  selector: {app: two-nodes, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # ranks do not authenticate each other, so nobody else may reach their ports
metadata:
  name: two-nodes
spec:
  podSelector:
    matchLabels: {app: two-nodes}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: two-nodes}
    - ports:
        - port: http
