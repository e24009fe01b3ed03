# Create the Secret first; docs/how-to/kueue.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: attribution
resources:
  - namespace.yaml
  - rbac.yaml
  - config.yaml
  - serve.yaml
  - sweep.yaml
  - worker.yaml
images:
  - name: gpu-attribution
    newName: gpu-attribution  # put your registry before it
    newTag: 0.1.0
