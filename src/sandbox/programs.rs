//! Finds the programs that the sandbox is made of.

use std::net::{Ipv4Addr, ToSocketAddrs};
use std::path::PathBuf;

use crate::base::error::{Error, Result};
use crate::base::text;

const NEEDED: [&str; 7] =
    ["munged", "slurmctld", "slurmd", "sinfo", "sbatch", "sshd", "ssh-keygen"];
const INSTALL: &str = "on Debian or Ubuntu, `scripts/setup` in Towline's source installs what is needed and starts no service";

pub fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories =
        std::env::split_paths(&path).chain(["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from));
    directories
        .map(|directory| directory.join(name))
        .find(|program| program.is_absolute() && program.is_file())
}

pub fn require_all() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Err(Error::new("the sandbox needs Slurm's daemons, which run only on Linux")
            .hint("`tow init` adds a real cluster; to try the sandbox, run tow in a Linux virtual machine"));
    }
    let missing: Vec<_> = NEEDED.into_iter().filter(|name| find(name).is_none()).collect();
    if !missing.is_empty() {
        return Err(Error::new(format!("the sandbox needs {}", text::list(missing))).hint(INSTALL));
    }
    loopback_variables().map(drop)
}

/// Slurm can listen on every address, or on that of the host's name. Where that is not 127.0.0.1,
/// nss_wrapper tells Slurm's programs that the host is called localhost.
pub fn loopback_variables() -> Result<Vec<(&'static str, String)>> {
    let name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let first = (name.as_str(), 0)
        .to_socket_addrs()
        .into_iter()
        .flatten()
        .find(|address| address.is_ipv4());
    if first.is_some_and(|address| address.ip() == Ipv4Addr::LOCALHOST) {
        return Ok(Vec::new());
    }
    let patterns = [
        format!("/usr/lib/{}-*/libnss_wrapper.so", std::env::consts::ARCH),
        "/usr/lib*/libnss_wrapper.so".into(),
    ];
    let library = patterns.iter().find_map(|pattern| glob::glob(pattern).ok()?.flatten().next()).ok_or_else(|| {
        Error::new(format!("the name {name} is not 127.0.0.1, so the sandbox needs libnss-wrapper to stay on loopback")).hint(INSTALL)
    })?;
    Ok(vec![
        ("LD_PRELOAD", library.display().to_string()),
        ("NSS_WRAPPER_HOSTNAME", "localhost".into()),
    ])
}
