# One active worker and two standbys, spread over nodes. The image holds sacctl and the handler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-worker
spec:
  replicas: 3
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
          command: [sacctl, consume, orders, --name, "$(POD_NAME)", --retry-connect, --, /app/handle-order]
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
