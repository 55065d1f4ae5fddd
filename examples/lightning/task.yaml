# tow jobs launch task.yaml
name: lightning
num_nodes: 2
workdir: .
resources:
  cpus: 2
  memory: 4
setup: python -c 'import lightning' 2>/dev/null || pip install --quiet lightning
# Lightning finds NODE_RANK, MASTER_ADDR and MASTER_PORT, and starts a process for each device.
run: python fit.py
