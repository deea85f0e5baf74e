# Replicas that each fit one machine, here Qwen3-Omni on two GPUs. docs/scaling.md says what to change.
apiVersion: apps/v1
kind: StatefulSet # so that each replica keeps a volume and a name of its own
metadata:
  name: moonlet
spec:
  replicas: 1
  serviceName: moonlet-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: moonlet}
  template:
    metadata:
      labels: {app: moonlet}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 180 # preStop, --shutdown-timeout, and time for the ranks to end
      shareProcessNamespace: true # as process 1, moonlet would not get SIGTERM while it loads
      containers:
        - name: moonlet
          image: moonlet:cuda # docker build --target cuda
          args:
            - serve
            - Qwen/Qwen3-Omni-30B-A3B-Instruct
            - --device=cuda # without it, a pod whose driver is missing would serve from its CPU
            - --tensor-parallel-size=2
            - --host=0.0.0.0
            - --shutdown-timeout=120
            - --log-format=json
          envFrom:
            - secretRef: {name: moonlet, optional: true} # HF_TOKEN, VLLM_API_KEY
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits: {nvidia.com/gpu: 2}
          startupProbe: # the port refuses connections until the model is ready. This allows two hours for a download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 1440
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the port, so it must wait until the pod has left the Service
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: weights, mountPath: /root/.cache} # the Hub's files, packed weights and compiled kernels
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # for NCCL
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: weights
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 150Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moonlet
spec:
  selector: {app: moonlet}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service # gives a router the names moonlet-0.moonlet-replicas, moonlet-1.moonlet-replicas and so on
metadata:
  name: moonlet-replicas
spec:
  clusterIP: None
  selector: {app: moonlet}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moonlet
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: moonlet}
