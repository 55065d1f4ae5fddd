# tow launch -c dev task.yaml, then open the address that it prints, with the token from Jupyter's log.
resources:
  accelerators: GPU:1
  ports: 8888

workdir: .

setup: pip install --quiet jupyterlab

run: jupyter lab --no-browser --allow-root --ip 127.0.0.1 --port 8888 --ServerApp.port_retries=0
