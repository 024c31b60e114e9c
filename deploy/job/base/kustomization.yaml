# A training Job of two ranks, each with a worker as its sidecar. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - coordinator.yaml
  - job.yaml
