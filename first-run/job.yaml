# Counts steps, and saves one only on the agent's signal. It completes when a later pod finds that checkpoint.
apiVersion: batch/v1
kind: Job
metadata:
  name: checkpoint
spec:
  backoffLimit: 1
  template:
    metadata:
      annotations:
        gpu-node-agent/on-notice: hold
        gpu-node-agent/signal: SIGUSR1
    spec:
      restartPolicy: Never
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: count
          image: public.ecr.aws/amazonlinux/amazonlinux:2023-minimal
          command:
            - sh
            - -c
            - |
              if [ -s /work/step ]; then echo "resumed from step $(cat /work/step)"; exit 0; fi
              step=0
              trap 'echo "$step" >/work/step' USR1
              trap 'exit 143' TERM
              : >/work/started
              while :; do sleep 1 & wait $!; step=$((step + 1)); done
          readinessProbe:
            exec:
              command: [cat, /work/started]
            periodSeconds: 2
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        # The cluster has one GPU node, so the next pod runs on this disk too.
        - name: work
          hostPath: {path: /var/lib/first-run, type: DirectoryOrCreate}
