# A cluster of a few machines of your own. Each needs sshd, rsync, make and the same Python, and
# must reach the others. Put in their addresses and your login, then from the checkout's root:
#   ray up examples/own_machines.yaml
#   ray exec examples/own_machines.yaml 'cd raynas && raynas search examples/digits.py'
cluster_name: lab
provider:
  type: local
  head_ip: 10.77.0.2
  worker_ips: [10.77.0.3]
auth:
  ssh_user: me
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  # One by one, as `ray up` reads every file of a mount, also those of a .venv that it will not
  # send. Add your own configs and data.
  ~/raynas/raynas: raynas
  ~/raynas/searchspaces: searchspaces
  ~/raynas/trials: trials
  ~/raynas/examples: examples
  ~/raynas/pyproject.toml: pyproject.toml
  ~/raynas/README.md: README.md
  ~/raynas/Makefile: Makefile
rsync_exclude: [__pycache__, runs]

setup_commands:
  - make -C ~/raynas setup
  - grep -q raynas/.venv ~/.bashrc || sed -i '1i export PATH=~/raynas/.venv/bin:$PATH' ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Under Ray's newer autoscaler, machines of one's own never join.
  - RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
