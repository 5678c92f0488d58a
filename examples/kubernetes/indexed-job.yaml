# Two pods that train together, and the etcd where they meet. See docs/kubernetes.md.
# Set the two images, the script and the resources. The claim `shared` must exist, and be ReadWriteMany.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # the same as parallelism and --nnodes
  parallelism: 2
  # By index, or every failed pod would double the pause before any other is replaced.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  podReplacementPolicy: Failed # the old pod finishes its save before the new one starts
  podFailurePolicy:
    rules: # what matches none, such as 75 (the machines failed), is retried up to the limit
      - action: Ignore # evicted or preempted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # deleted
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob # ftrun has given up on the script, or was called wrongly
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never # OnFailure would restart whatever the exit code
      terminationGracePeriodSeconds: 90 # above --shutdown-timeout
      subdomain: train
      containers:
        - name: train
          image: your-image # with torch, ftrun and the script
          command:
            - ftrun
            - --nnodes=2
            - --nproc-per-node=auto
            - --rdzv-backend=etcd
            - --rdzv-endpoint=train-etcd:2379
            - --rdzv-id=train
            # Kubernetes may take 10 minutes to replace a pod, and etcd may start after these pods.
            - --rdzv-conf=join_timeout=1800,read_timeout=600
            - --shutdown-timeout=60
            - --checkpoint-dir=/shared/train/checkpoints
            - --log-dir=/shared/train/logs
            - --resume-arg=--resume {}
          args: [train.py, --checkpoint-dir=/shared/train/checkpoints]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: shm # the default of 64 MB is too small for NCCL and DataLoader workers
          emptyDir: {medium: Memory}
---
# Gives the pods names that resolve: train-0.train, train-1.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: train-etcd
spec:
  strategy: {type: Recreate} # two at once would split the job
  selector:
    matchLabels: {app: train-etcd}
  template:
    metadata:
      labels: {app: train-etcd}
    spec:
      enableServiceLinks: false # etcd takes ETCD_* variables as options
      containers:
        - name: etcd
          image: your-etcd-image # 3.4 or later
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://train-etcd:2379
            - --auto-compaction-retention=1h
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data # if etcd comes back empty, the agents write the job back
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: train-etcd
spec:
  clusterIP: None
  selector: {app: train-etcd}
  ports: [{port: 2379}]
