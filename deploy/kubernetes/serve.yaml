apiVersion: apps/v1
kind: Deployment
metadata:
  name: attribution-serve
  namespace: attribution
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: attribution
      app.kubernetes.io/component: serve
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
        - name: serve
          image: gpu-attribution:0.1.0
          args: [serve]
          env:
            - {name: ATTRIBUTION_CONFIG, value: /etc/attribution/attribution.toml}
            - {name: ATTRIBUTION_CACHE_DIR, value: /tmp/cache}
            - name: ATTRIBUTION_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: attribution, key: ATTRIBUTION_DATABASE_URL}
            - name: ATTRIBUTION_SERVER__READ_TOKENS
              valueFrom:
                secretKeyRef: {name: attribution, key: ATTRIBUTION_SERVER__READ_TOKENS}
            - name: ATTRIBUTION_SERVER__WRITE_TOKENS
              valueFrom:
                secretKeyRef: {name: attribution, key: ATTRIBUTION_SERVER__WRITE_TOKENS}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # Not /healthz: a restart does not bring a database back.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 250m, memory: 512Mi}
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
---
apiVersion: v1
kind: Service
metadata:
  name: attribution
  namespace: attribution
spec:
  selector:
    app.kubernetes.io/name: attribution
    app.kubernetes.io/component: serve
  ports:
    - {name: http, port: 8000, targetPort: http}
