# An autoscaling GPU cluster on AWS that installs this checkout. From the checkout's root:
#   ray up cluster.yaml
#   ray exec cluster.yaml 'cd raynas && raynas search examples/fashion_mnist.py'
#   ray down cluster.yaml
# It is valid against Ray's schema, and has not been run on AWS. See docs/cluster.md.
cluster_name: raynas
max_workers: 4
upscaling_speed: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It keeps the run directory, and its processors for the strategy.
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image is too old for torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}  # What a reclaimed node had is given out again.
      # For storage="s3://...": make this profile first, as docs/cluster.md shows.
      # IamInstanceProfile: {Name: raynas-worker}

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
  - test -x ~/venv/bin/pip || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin ~/.bashrc || sed -i '1i export PATH=~/venv/bin:$PATH' ~/.bashrc
  - ~/venv/bin/pip install 'ray==2.61.0' -e ~/raynas[cluster,onnx,vision]  # The same Ray everywhere.
head_setup_commands:
  - ~/venv/bin/pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # Workers get the head's own image. The head's role may not look one up, and "latest" moves.
  - sed -i "s|resolve:ssm:[a-z0-9_./-]*|$(ec2metadata --ami-id)|g" ~/ray_bootstrap_config.yaml
  # The dashboard stays on loopback. `ray dashboard cluster.yaml` forwards it.
  # The older autoscaler is the one that raynas is tested with.
  - ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
