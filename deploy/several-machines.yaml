# Replicas that each span machines, here Kimi-K2.5 on two of eight GPUs. The cluster needs the LeaderWorkerSet
# controller, and a storage class that several machines can mount. docs/scaling.md says what to change.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: moonlet-group # the controller makes a Service of this name, for the ranks
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart # when one rank ends, all do
    leaderTemplate:
      metadata:
        labels: {app: moonlet-group, role: leader}
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
          prometheus.io/path: /metrics
      spec:
        terminationGracePeriodSeconds: 180 # preStop, --shutdown-timeout, and time for the ranks to end
        shareProcessNamespace: true # as process 1, moonlet would not get SIGTERM while it loads
        initContainers:
          - &download # ranks wait only half an hour for each other
            name: download
            image: &image moonlet:cuda # docker build --target cuda
            command: [hf, download, &model moonshotai/Kimi-K2.5]
            envFrom: &secrets
              - secretRef: {name: moonlet, optional: true} # HF_TOKEN, VLLM_API_KEY
            volumeMounts: &mounts
              - {name: weights, mountPath: /root/.cache}
              - {name: shm, mountPath: /dev/shm}
        containers:
          - name: moonlet
            image: *image
            args:
              - serve
              - *model
              - --device=cuda # without it, a pod whose driver is missing would serve from its CPU
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(POD_IP)
              - --host=0.0.0.0
              - --shutdown-timeout=120
              - --log-format=json
            env:
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            envFrom: *secrets
            ports:
              - {name: http, containerPort: 8000}
            resources: &resources
              requests: {cpu: 32, memory: 128Gi}
              limits: {nvidia.com/gpu: 8}
            startupProbe: # the port refuses connections until every rank is ready. This allows an hour
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              failureThreshold: 720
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
            volumeMounts: *mounts
        volumes: &volumes
          - name: weights
            persistentVolumeClaim: {claimName: moonlet-weights}
          - name: shm # for NCCL
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
    workerTemplate: # workers have no port to probe. The ranks watch each other, and exit on a fault
      metadata:
        labels: {app: moonlet-group, role: worker}
      spec:
        terminationGracePeriodSeconds: 180
        shareProcessNamespace: true
        initContainers:
          - *download
          - name: find-leader # its name may take a while to appear, and moonlet takes an unknown one for a mistake
            image: *image
            command: [sh, -c, 'until getent hosts "$LWS_LEADER_ADDRESS"; do sleep 1; done']
        containers:
          - name: moonlet
            image: *image
            args: # all other settings come from the leader
              - serve
              - *model
              - --device=cuda
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --headless
            envFrom: *secrets
            resources: *resources
            lifecycle:
              preStop: # the leader's last requests need this rank. It ends by itself when the leader does
                exec:
                  command: [sleep, "170"]
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moonlet-weights
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Service
metadata:
  name: moonlet
spec:
  selector: {app: moonlet-group, role: leader}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # ranks do not authenticate each other, so others may reach only the API
metadata:
  name: moonlet-group
spec:
  podSelector:
    matchLabels: {app: moonlet-group}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: moonlet-group}
    - ports:
        - port: 8000
