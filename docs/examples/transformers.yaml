# Runs train_transformers.py on two nodes. ../training.md says what it needs, and why each part is here.
apiVersion: v1
kind: Service
metadata:
  name: transformers
spec:
  clusterIP: None
  selector:
    gpu-node-agent/gang: transformers
---
apiVersion: batch/v1
kind: Job
metadata:
  name: transformers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A drain spends none of these retries.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels:
        gpu-node-agent/gang: transformers
      annotations:
        gpu-node-agent/on-notice: hold
        gpu-node-agent/signal: SIGTERM
        gpu-node-agent/signal-containers: train
    spec:
      subdomain: transformers
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: train
          image: IMAGE
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=transformers-0.transformers
            - --master-port=29500
            - --rdzv-conf=timeout=86400
            - /code/train_transformers.py
          env:
            - {name: CHECKPOINTS, value: /checkpoints/transformers}
            # Otherwise torchrun kills its ranks 30 s after SIGTERM.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "900"}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: code, configMap: {name: training-code}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
        - {name: shm, emptyDir: {medium: Memory}}
