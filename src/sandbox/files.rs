//! The sandbox's configuration files.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use super::{GPUS_PER_NODE, SITE, Sandbox, nodes, programs};
use crate::base::error::{Context, Error, Result};
use crate::base::paths::user_name;
use crate::base::shell::quote;
use crate::base::{paths, shell};
use crate::model::slurm;

pub struct Ports {
    pub ssh: u16,
    pub controller: u16,
    first_node: u16,
}

impl Ports {
    /// A free run of ports, below those that the kernel hands to outgoing connections.
    pub fn choose() -> Result<Self> {
        let starts = (0..100).map(|_| 10_000 + (getrandom::u32().unwrap_or(0) % 2_400) as u16 * 4);
        let free = |start: &u16| {
            (*start..start + 2 + nodes().len() as u16)
                .all(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        };
        let start = starts
            .into_iter()
            .find(free)
            .ok_or_else(|| Error::new("no ports are free on 127.0.0.1"))?;
        Ok(Self { ssh: start, controller: start + 1, first_node: start + 2 })
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    paths::open_private(path)?
        .write_all(text.as_bytes())
        .context(format_args!("cannot write {}", path.display()))
}

/// What a test adds to a configuration, to make the sandbox stand for another kind of site.
fn added(variable: &str) -> String {
    std::env::var(variable).unwrap_or_default()
}

fn replaced(variable: &str, usual: &str) -> String {
    Some(added(variable)).filter(|text| !text.is_empty()).unwrap_or(usual.into())
}

impl Sandbox {
    /// The variables that Slurm's programs need, in the daemons and in every login.
    pub(super) fn variables(&self) -> Result<Vec<(&'static str, String)>> {
        let mut variables = programs::loopback_variables()?;
        variables.push(("SLURM_CONF", self.run.join("slurm.conf").display().to_string()));
        Ok(variables)
    }

    pub(super) fn write_slurm(&self, ports: &Ports, version: &str) -> Result<()> {
        let (run, user) = (self.run.display(), user_name());
        let mut conf = format!(
            "ClusterName=local\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort={}\n\
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\nAuthInfo=socket={run}/munge.sock,cred_expire=30\n\
             SlurmUser={user}\nSlurmdUser={user}\nStateSaveLocation={run}/state\nSlurmdSpoolDir={run}/%n\n\
             SlurmctldPidFile={run}/slurmctld.pid\nSlurmdPidFile={run}/%n.pid\nPlugStackConfig={run}/plugstack.conf\n\
             SlurmdParameters=config_overrides\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n\
             MpiDefault=none\nTmpFS={run}/%n\nMailProg=/bin/true\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\n\
             DefMemPerCPU=256\nGresTypes=gpu\nReturnToService=2\nKillWait=5\nPropagateResourceLimits=NONE\n\
             SchedulerParameters=batch_sched_delay=0,sched_min_interval=0\n",
            ports.controller
        );
        let more = added("TOW_TEST_SLURM_CONF");
        let key = |line: &str| line.split('=').next().map(String::from);
        let kept = conf.lines().filter(|own| more.lines().all(|other| key(other) != key(own)));
        conf = kept.map(|line| format!("{line}\n")).collect();
        let (mut gres, shape) = (String::new(), replaced("TOW_TEST_NODE", "CPUs=32"));
        for (port, node) in (ports.first_node..).zip(nodes()) {
            let devices = paths::private_directory(self.run.join(&node))?;
            for index in 0..GPUS_PER_NODE {
                let device = match added("TOW_TEST_GPUS").as_str() {
                    "" => "/dev/null".into(),
                    dir => format!("{dir}/gpu{index}"),
                };
                std::os::unix::fs::symlink(device, devices.join(format!("gpu{index}")))
                    .context("cannot make a simulated GPU")?;
            }
            conf += &format!(
                "NodeName={node} NodeHostname={node} NodeAddr=127.0.0.1 Port={port} {shape} RealMemory=131072 Gres=gpu:h100:{GPUS_PER_NODE}\n"
            );
            gres += &format!(
                "NodeName={node} Name=gpu Type=h100 File={run}/{node}/gpu[0-{}]\n",
                GPUS_PER_NODE - 1
            );
        }
        conf += &format!(
            "PartitionName=gpu Nodes={} Default=YES MaxTime=INFINITE\n{more}\n",
            nodes().join(",")
        );
        let pyxis = Some(added("TOW_TEST_PYXIS")).filter(|plugin| !plugin.is_empty());
        let plugins = pyxis.map(|plugin| format!("required {plugin} runtime_path={run}/pyxis\n"));
        paths::private_directory(self.run.join("state"))?;
        write(
            &self.run.join("munge.key"),
            &(0..8).map(|_| paths::random_hex(16)).collect::<String>(),
        )?;
        write(&self.run.join("plugstack.conf"), &plugins.unwrap_or_default())?;
        // slurmd would pick cgroup v2, which takes root and systemd. Before 24.05 it cannot be told
        // to use none, but v1 does nothing until it is used.
        let cgroups =
            if slurm::version(version) >= Some((24, 5)) { "disabled" } else { "cgroup/v1" };
        let cgroups = replaced("TOW_TEST_CGROUP_CONF", &format!("CgroupPlugin={cgroups}\n"));
        write(&self.run.join("cgroup.conf"), &cgroups)?;
        write(&self.run.join("gres.conf"), &gres)?;
        write(&self.run.join("slurm.conf"), &conf)
    }

    /// The keys must be there already.
    pub(super) fn write_sshd(&self, ports: &Ports) -> Result<()> {
        let (run, user) = (self.run.display(), user_name());
        // Logins get a home of their own, so that the user's real one is left alone.
        paths::private_directory(self.home.clone())?;
        let mut variables = self.variables()?;
        variables.push(("HOME", self.home.display().to_string()));
        let variables = variables
            .iter()
            .map(|(name, value)| shell::directive_value(&format!("{name}={value}")).into_owned());
        // Without PAM, an sshd run by root refuses an account that has no password.
        let locked = fs::read_to_string("/etc/shadow")
            .is_ok_and(|shadow| shadow.lines().any(|line| line.starts_with(&format!("{user}:!"))));
        let config = format!(
            "{}\nListenAddress 127.0.0.1:{}\nHostKey {run}/host_key\nPidFile none\nAuthorizedKeysFile {run}/user_key.pub\n\
             StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM {}\nPermitUserRC no\nSetEnv {}\n",
            added("TOW_TEST_SSHD_CONFIG"),
            ports.ssh,
            if locked { "yes" } else { "no" },
            variables.collect::<Vec<_>>().join(" "),
        );
        write(&self.run.join("sshd_config"), &config)?;
        let profile = self.home.join(".bash_profile");
        if !profile.exists() {
            let slurm = programs::find("sbatch")
                .and_then(|path| Some(path.parent()?.display().to_string()))
                .unwrap_or_default();
            write(&profile, &format!("PATH=$HOME/bin:$PATH:{}\n", quote(&slurm)))?;
        }
        Ok(())
    }

    /// Offers the sandbox as a site.
    pub(super) fn write_site(&self, ports: &Ports) -> Result<()> {
        let (run, port) = (self.run.display(), ports.ssh);
        let key = fs::read_to_string(self.run.join("host_key.pub"))
            .context("cannot read the sandbox's host key")?;
        write(&self.run.join("known_hosts"), &format!("[127.0.0.1]:{port} {key}"))?;
        let config = format!(
            "Host {SITE}\n    HostName 127.0.0.1\n    Port {port}\n    User {}\n    IdentityFile {run}/user_key\n    \
             IdentitiesOnly yes\n    UserKnownHostsFile {run}/known_hosts\n    StrictHostKeyChecking yes\n",
            user_name()
        );
        write(&self.sites_file, &config)
    }
}
