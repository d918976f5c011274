# A template: it has not been run on a real cluster. Set the image, which needs distdispatch[gpu],
# and the pods' network, and make the claim "runs", which every pod must be able to mount.
apiVersion: v1
kind: Service
metadata:
  name: distdispatch
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: distdispatch
---
# TensorFlow and NCCL have no authentication, so only the job's own pods may reach them, on any
# port. This has no effect unless the cluster's network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distdispatch
spec:
  podSelector:
    matchLabels: {job-name: distdispatch}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {job-name: distdispatch}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: distdispatch
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  template:
    spec:
      subdomain: distdispatch
      # Each pod's launcher restarts a lost worker. This restarts a launcher that has ended.
      restartPolicy: OnFailure
      # After SIGTERM the workers finish their step and save. The default, 30 s, is too short for a
      # large model on a network disk.
      terminationGracePeriodSeconds: 300
      containers:
        - name: worker
          image: YOUR_IMAGE
          command: [distdispatch, run, digits, --run_dir=/runs/cluster]
          # A pod that is replaced gets a new address, which its name may be slow to show. Allow
          # the pods' network, such as 10.244.0.0/16, and the policy above narrows it to this job.
          # Where policies are not enforced, leave this out: a replaced pod then joins later.
          args: [--allow_from=YOUR_POD_NETWORK]
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["distdispatch-0.distdispatch:2222",
                "distdispatch-1.distdispatch:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
          resources:
            limits:
              nvidia.com/gpu: 2
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
        # NCCL passes data through /dev/shm, of which a container gets only 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
