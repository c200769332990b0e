# A diagnosis under Kubernetes' MPI Operator. Set the image (configs/Dockerfile builds one), the
# counts, the RDMA resource, the claim, and the launcher's variables.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: topodiag
spec:
  slotsPerWorker: 8
  launcherCreationPolicy: WaitForWorkersReady # the launcher gets only one try
  runPolicy:
    backoffLimit: 0 # a failed verdict is an answer: do not run again
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: launcher
              image: your-image-with-topodiag
              # Ranks start over ssh, and see no variable of the workers' containers. Give NCCL's here.
              env:
                - {name: MANAGEMENT_INTERFACE, value: eth0} # the workers'; this pod's own is eth0
                # - {name: NCCL_IB_GID_INDEX, value: "3"}
                # - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
              command: [sh, -c]
              args:
                - |
                  exec mpirun --allow-run-as-root --bind-to none --wdir /data \
                    --mca plm_rsh_args "-p 2222 -o ConnectionAttempts=10" \
                    --mca oob_tcp_if_include "eth0,$MANAGEMENT_INTERFACE" \
                    -x TOPODIAG_MPI_INTERFACE="$MANAGEMENT_INTERFACE" \
                    $(env | sed -nE 's/^((NCCL|OFI_NCCL|FI)_\w+|LD_LIBRARY_PATH)=.*/-x \1/p') \
                    "$(command -v topodiag)" diagnose --topology pod-a.yaml
    Worker:
      replicas: 64
      template:
        spec:
          hostNetwork: true # ranks then have their node's name, as the topology does
          dnsPolicy: ClusterFirstWithHostNet
          containers:
            - name: worker
              image: your-image-with-topodiag
              command: [/usr/sbin/sshd, -De, -p, "2222"] # the node's own sshd has port 22
              securityContext:
                capabilities: {add: [IPC_LOCK]}
              resources:
                limits: {nvidia.com/gpu: 8, rdma/ib: 1}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: topodiag}}
            - {name: shm, emptyDir: {medium: Memory}}
