# A single process that saves its work when its node gets a notice, works on until
# it is stopped, and resumes elsewhere. It needs a claim named "checkpoints".
# Not for PyTorch, whose ranks would never get this signal: see ../training.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # Losing the node does not count against backoffLimit.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      annotations:
        gpu-node-agent/on-notice: hold
        gpu-node-agent/signal: SIGUSR1
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 10
      containers:
        - name: train
          image: busybox:1.37
          command:
            - sh
            - -c
            - |
              step=$(cat /checkpoints/step 2>/dev/null || echo 0)
              save() {
                echo "$step" >/checkpoints/step.new && mv /checkpoints/step.new /checkpoints/step
                echo "saved step $step on $1; reason $(cat /notice/reason), stop at $(cat /notice/deadline)"
              }
              trap 'save SIGUSR1' USR1
              trap 'save SIGTERM; exit 143' TERM
              echo "starting at step $step"
              while [ "$step" -lt 100000 ]; do
                sleep 1 & wait $!
                step=$((step + 1))
              done
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: notice, mountPath: /notice}
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
        - name: notice
          downwardAPI:
            items:
              - path: reason
                fieldRef:
                  fieldPath: metadata.annotations['gpu-node-agent/reason']
              - path: deadline
                fieldRef:
                  fieldPath: metadata.annotations['gpu-node-agent/deadline']
