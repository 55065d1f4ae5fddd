//! The next step after a failed login, the same for both SSH clients.

use crate::base::shell;
use crate::base::shell::quote;
use crate::ssh::config::{Entry, Route};

pub const TUNNEL_DOWN: &str = "nothing listens on that port of this computer: start the tunnel or `kubectl port-forward` again";
pub const TOO_MANY_KEYS: &str = "too many authentication failures: name the right key with IdentityFile, and set IdentitiesOnly yes";
pub const REVOKED: &str = "do not use this host; tell the site's admins";
pub const UNKNOWN_HOST: &str = "get the key from the site's admins and add it to your known_hosts";

pub fn in_terminal(entry: &Entry) -> String {
    format!("run `tow check {}` in a terminal; the daemon then keeps the connection", entry.alias)
}

pub fn rejected_key(entry: &Entry) -> String {
    let mut kubectl = vec!["kubectl", "exec", "-it", "-n", "tenant-slurm"];
    if let Route::Kubernetes(cluster) = &entry.route {
        kubectl[4] = &cluster.namespace;
        kubectl.extend(cluster.context.iter().flat_map(|context| ["--context", context]));
    }
    format!(
        "check User and IdentityFile. If they are right, the key is not in the authorized_keys of {user}, or \
         others can write to that file, ~/.ssh or the home. An admin can check and mend that on {host}:\n  \
         home=$(getent passwd {user} | cut -d: -f6); ls -ld $home $home/.ssh $home/.ssh/authorized_keys\n  \
         chown {user} $home; chown -R {user} $home/.ssh; chmod go-w $home; chmod 700 $home/.ssh; chmod 600 $home/.ssh/authorized_keys\n\
         On SUNK, in a shell from: {} slurm-login-0 -c sshd -- bash",
        shell::join(kubectl),
        user = quote(&entry.user),
        host = entry.alias,
    )
}
