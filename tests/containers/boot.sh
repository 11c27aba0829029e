#!/bin/bash
# The first command in a workstation's namespaces: boot.sh DIRECTORY DEPS. It seals the machine,
# installs the engines, writes out the environment, and lasts until its stdin closes.
set -eu
cd "$1"
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/{deps,etc,etc.work}
mount --rbind "$2" /run/deps
for directory in /var/lib /var/tmp /usr/local /dev/shm; do
  mount -t tmpfs -o "mode=$(stat -c %a $directory)" tmpfs $directory
done
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work overlay /etc
rm -rf /etc/{cdi,containers,docker,enroot}
cp -R etc/. /etc

# The engines see no cgroup but the one that was made for them.
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup

mkdir /usr/local/bin
ln -s /run/deps/containers/usr/bin/{conmon,crun,podman} /run/deps/kubernetes-runtime/usr/sbin/runc \
  /run/deps/docker/usr/{bin,sbin}/* /run/deps/container-tools/bin/{apptainer,docker-compose} \
  /usr/local/bin
install -m 4755 /run/deps/containers/usr/bin/new[ug]idmap /usr/local/bin
mkdir -p /usr/local/lib/docker/cli-plugins
ln -s /usr/local/bin/docker-compose /usr/local/lib/docker/cli-plugins

env -0 >environment.new && mv environment.new environment
exec cat
