# One active worker and two standbys, spread over nodes. The image holds sacctl and the handler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-worker
spec:
  replicas: 3
  minReadySeconds: 10
  selector:
    matchLabels: {app: orders-worker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: orders-worker}
    spec:
      # Longer than --stop-timeout, so that the message in hand can finish.
      terminationGracePeriodSeconds: 35
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: orders-worker}
      containers:
        - name: worker
          image: registry.example.com/orders-worker:1
          command: [sacctl, consume, orders, --name, "$(POD_NAME)", --retry-connect]
          args: [--listen, "0.0.0.0:9419", --, /app/handle-order]
          ports:
            - {name: http, containerPort: 9419}
          # A pod is ready once it is in line, so a rollout with a wrong URL keeps the old ones.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # Lets `sacctl status` notice when every pod is on one node.
            - name: SACCTL_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: SACCTL_URL
              value: amqp://worker@rabbitmq:5672/%2F
            - name: SACCTL_PASSWORD
              valueFrom: {secretKeyRef: {name: rabbitmq-worker, key: password}}
