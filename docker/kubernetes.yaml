# feedline keygen key && kubectl create secret generic feedline --from-file=key
# Set the image to one that you have pushed, and then: kubectl apply -f docker/kubernetes.yaml
# A trainer needs the same two variables and the same volume as a worker.
apiVersion: v1
kind: Service
metadata:
  name: feedline-coordinator
spec:
  selector: {app: feedline-coordinator}
  ports: [{port: 5555}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline-coordinator
spec:
  # Two coordinators behind one name would each get only some of the workers.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: feedline-coordinator}
  template:
    metadata:
      labels: {app: feedline-coordinator}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: coordinator
          image: feedline
          args: [serve, --bind, local, --bind, "tcp://*:5555", --workers, "0"]
          env: [{name: FEEDLINE_KEY, value: /run/feedline/key}]
          volumeMounts: [{name: key, mountPath: /run/feedline, readOnly: true}]
          livenessProbe:
            exec: {command: [feedline, status]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 2Gi}
      volumes:
        - name: key
          secret: {secretName: feedline, defaultMode: 0440}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: feedline-worker}
  template:
    metadata:
      labels: {app: feedline-worker}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      # So that something reaps the processes of jobs that have ended.
      shareProcessNamespace: true
      containers:
        - name: worker
          image: feedline
          # It starts a process for each CPU of its limit.
          args: [worker]
          env:
            - {name: FEEDLINE_ADDRESS, value: "tcp://feedline-coordinator:5555"}
            - {name: FEEDLINE_KEY, value: /run/feedline/key}
          volumeMounts: [{name: key, mountPath: /run/feedline, readOnly: true}]
          resources:
            limits: {cpu: "4", memory: 8Gi}
      volumes:
        - name: key
          secret: {secretName: feedline, defaultMode: 0440}
