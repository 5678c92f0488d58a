# NOT RUN: written from the source of Kubeflow Trainer 2.3 and JobSet 0.12. See docs/kubernetes.md.
# Set the image, the script and the resources. The claim `shared` must exist, and be ReadWriteMany.

# A TrainJob cannot set failure policies, and the stock runtime restarts a container whatever its exit code.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ftrun
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    torch: {}
  template:
    spec: # with no failurePolicy here, the TrainJob fails when its Job does
      replicatedJobs:
        - name: node # Trainer needs this name, here and for the container
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec: # indexed-job.yaml gives the reasons
              completionMode: Indexed
              backoffLimitPerIndex: 6
              maxFailedIndexes: 0
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: Ignore
                    onExitCodes: {operator: In, values: [143]}
                  - action: FailJob
                    onExitCodes: {operator: In, values: [1, 2]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 90
                  containers:
                    - name: node
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shared
                      persistentVolumeClaim: {claimName: shared}
                    - name: shm
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: ftrun}
  trainer:
    image: your-image # with torch, ftrun and the script
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
    command: # the nodes, the ranks and the rendezvous come from Trainer's PET_* variables
      - ftrun
      - --rdzv-id=train
      - --rdzv-conf=join_timeout=1800 # Kubernetes may take 10 minutes to replace a pod
      - --shutdown-timeout=60
      - --checkpoint-dir=/shared/train/checkpoints
      - --log-dir=/shared/train/logs
      - --resume-arg=--resume {}
    args: [train.py, --checkpoint-dir=/shared/train/checkpoints]
