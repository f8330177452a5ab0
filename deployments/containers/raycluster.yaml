# envsubst '$IMAGE' < deployments/containers/raycluster.yaml | kubectl apply --filename -
# The secret has RAY_AUTH_TOKEN, and all pods must be able to mount the volume at once.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gpusafe
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # No task competes with the head.
    template:
      spec:
        securityContext: &security
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: { type: RuntimeDefault }
        containers:
          - name: ray-head
            image: $IMAGE
            securityContext: &unprivileged { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
            env:
              - { name: RAY_AUTH_MODE, value: token }
            envFrom: &secrets
              - secretRef: { name: gpusafe }
            resources:
              limits: { cpu: 2, memory: 8Gi }
            volumeMounts:
              - &data-mount { name: data, mountPath: /data }
        volumes:
          - &data { name: data, persistentVolumeClaim: { claimName: gpusafe-data } }
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          # A pod that is evicted drains first. That must outlast a task's grace_seconds and the upload of its last save.
          terminationGracePeriodSeconds: 150
          securityContext: *security
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: ray-worker
              image: $IMAGE
              securityContext: *unprivileged
              env:
                - { name: RAY_AUTH_MODE, value: token }
                # KubeRay's init container waits for the head. It gets this list, and not envFrom.
                - { name: RAY_AUTH_TOKEN, valueFrom: { secretKeyRef: { name: gpusafe, key: RAY_AUTH_TOKEN } } }
                - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120" }
              envFrom: *secrets
              resources:
                limits: { cpu: 8, memory: 64Gi, nvidia.com/gpu: 2 }
              volumeMounts:
                - *data-mount
                - { name: shared-memory, mountPath: /dev/shm }
          volumes:
            - *data
            - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 16Gi } }
