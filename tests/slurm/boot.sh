#!/bin/bash
# The first command in a test cluster's namespaces: boot.sh DIRECTORY BUILD PACKAGES [HIERARCHY...].
# It seals the node, starts munge and slurmctld, writes out the environment, and lasts until its
# stdin closes.
set -eu
cd "$1"
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, Slurm's getaddrinfo fails.
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/lib # for the agent's accounts
mount --bind passwd /etc/passwd
mount --bind group /etc/group

# The unpacked packages become /usr/local, except that slurmd runs /usr/sbin/slurmstepd.
packages=$3
mkdir /run/sbin
for program in "$packages"/usr/sbin/*; do cp "$program" "/run/sbin/$(basename "$program" -wlm)"; done
mount --bind "$packages/usr/bin" /usr/local/bin
mount --bind /run/sbin /usr/local/sbin
mount --bind /run/sbin /usr/sbin
# A later Debian's Slurm comes with its libraries, glibc among them.
libraries=/usr/lib/$(uname -m)-linux-gnu
if [[ -e $packages$libraries/libc.so.6 ]]; then
  mount -t overlay -o "lowerdir=$(realpath "$packages")$libraries:$libraries" overlay "$libraries"
fi

# What NVIDIA's kernel module shows of each GPU. Minor numbers run against the order on the bus.
if [[ -e detectable ]]; then
  mkdir /run/dev
  cp -a nvidia* /dev/{full,null,random,urandom,zero,fd,std*} /run/dev
  mkdir -m 1777 /run/dev/shm
  mount --bind /run/dev /dev
  mount -t tmpfs tmpfs /proc/driver
  mount -t tmpfs tmpfs /sys/bus
  for file in nvidia*; do
    bus=$(printf '0000:%02x:00.0' $((64 - ${file#nvidia})))
    mkdir -p "/proc/driver/nvidia/gpus/$bus" "/sys/bus/pci/drivers/nvidia/$bus"
    printf 'Model: \t\t sim\nDevice Minor: \t %s\n' "${file#nvidia}" >"/proc/driver/nvidia/gpus/$bus/information"
    echo 0 >"/sys/bus/pci/drivers/nvidia/$bus/local_cpulist"
  done
fi

# Slurm sees no cgroup but the one that was made for it.
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for hierarchy in "${@:4}"; do
  mkdir "/sys/fs/cgroup/$hierarchy"
  mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/$hierarchy"
done

(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --force --socket="$1/munge.sock" --key-file="$1/munge.key" --pid-file="$1/munged.pid" \
  --seed-file="$1/munge.seed" --log-file="$1/munged.log" >/dev/null
LD_PRELOAD=$2/tests/libskip-ahead.so slurmctld -D -c -i >slurmctld.log 2>&1 &
env -0 >environment.new && mv environment.new environment
exec cat
