apiVersion: apps/v1
kind: Deployment
metadata:
  name: attribution-worker
  namespace: attribution
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: attribution
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: attribution
      # Or Kubernetes would add ATTRIBUTION_* variables for the Service, which are read as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gpu-attribution:0.1.0
          args: [worker]
          env:
            - {name: ATTRIBUTION_CONFIG, value: /etc/attribution/attribution.toml}
            - {name: ATTRIBUTION_CACHE_DIR, value: /tmp/cache}
            - name: ATTRIBUTION_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: attribution, key: ATTRIBUTION_DATABASE_URL}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/attribution, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: attribution}
        - name: tmp
          emptyDir: {sizeLimit: 10Gi}
