# One exporter for every SAC queue of a broker. Build its image from the Containerfile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sacctl-exporter
spec:
  replicas: 1
  selector:
    matchLabels: {app: sacctl-exporter}
  template:
    metadata:
      labels: {app: sacctl-exporter}
      # For a Prometheus that finds pods by these. With its operator, add a PodMonitor for `http`.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9420"}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: exporter
          image: registry.example.com/sacctl:1
          args: [exporter, --all-vhosts, --listen, "0.0.0.0:9420", --events, "-"]
          ports:
            - {name: http, containerPort: 9420}
          # A pod is ready once it sees the broker, so a rollout with a wrong URL keeps the old one.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 150Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - name: SACCTL_URL
              value: amqp://monitor@rabbitmq:5672/%2F
            - name: SACCTL_PASSWORD
              valueFrom: {secretKeyRef: {name: rabbitmq-monitor, key: password}}
