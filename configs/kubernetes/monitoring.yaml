# The alerts in ../prometheus/alerts.yml look for job="spillgate", which is a label of every server's pod.
# This has the Prometheus Operator copy it. Add the labels that your Prometheus's podMonitorSelector asks for.
# A Prometheus that finds pods by their prometheus.io annotations, and maps their labels, needs nothing more.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: spillgate
spec:
  selector:
    matchLabels: {job: spillgate}
  jobLabel: job
  podMetricsEndpoints:
    - {port: http, interval: 15s}
