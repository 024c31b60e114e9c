# The same Job, with the worker decoding on the trainer's own card.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - claim.yaml
patches:
  - path: job.yaml
