# A diagnosis on Kubernetes with no operator and no MPI: an Indexed Job with a pod for each node, under torchrun.
#   kubectl apply -f job.yaml && kubectl logs -f -l job-name=topodiag,batch.kubernetes.io/job-completion-index=0
# Set the image (configs/Dockerfile builds one), the three counts of nodes, the two of GPUs, the RDMA resource
# and the claim. The claim's volume must hold pod-a.yaml, and be one that many nodes can mount.
#
# It takes two privileges, and Pod Security's `baseline` refuses both, so its namespace needs the label
# pod-security.kubernetes.io/enforce=privileged:
#   hostNetwork  A rank then has its node's name, as the topology does, and sees the rails' own interfaces,
#                addresses and GIDs. It opens port 29400 of one node, with no authentication.
#   IPC_LOCK     RDMA pins its buffers, far beyond a container's limit on locked memory.
# It is not a privileged container, mounts nothing of the host, and has no token for Kubernetes' API.
apiVersion: v1
kind: Service
metadata:
  name: topodiag
spec:
  clusterIP: None # gives pod 0 the name topodiag-0.topodiag
  publishNotReadyAddresses: true
  selector: {job-name: topodiag}
  ports:
    - {name: store, port: 29400}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: topodiag
spec:
  completionMode: Indexed
  completions: 64
  parallelism: 64
  backoffLimit: 0 # a failed verdict is an answer: do not run again
  activeDeadlineSeconds: 3600 # or pods would hold their GPUs for one that is never scheduled
  template:
    spec:
      restartPolicy: Never
      subdomain: topodiag
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity: # one pod on each node
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {job-name: topodiag}}
      containers:
        - name: topodiag
          image: your-image-with-topodiag
          workingDir: /data # rank 0 leaves the run folder here, under topodiag-runs/
          command:
            - torchrun
            - --nnodes=64
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=topodiag-0.topodiag
            - --master-port=29400
            - --module
            - topodiag
          args: [diagnose, --topology, pod-a.yaml, --require-all]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            # The site's settings of NCCL go here, as for a training job.
            # - {name: NCCL_IB_GID_INDEX, value: "3"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {add: [IPC_LOCK]}
          resources:
            limits: {nvidia.com/gpu: 8, rdma/ib: 1}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: topodiag}}
        - {name: shm, emptyDir: {medium: Memory}}
