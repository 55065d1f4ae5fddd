//! Programs that a sites file asks to run on this computer.

use std::process::Stdio;

use crate::caller::Origin;

/// `text` as a shell command in the caller's surroundings, not the daemon's.
#[expect(clippy::disallowed_methods, reason = "transports start processes here")]
pub(super) fn shell_command(text: &str, origin: &Origin) -> std::process::Command {
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", text]).env_clear().envs(&origin.env).current_dir(&origin.home);
    command
}

pub fn succeeds(text: &str, origin: &Origin) -> bool {
    let mut command = shell_command(text, origin);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.status().is_ok_and(|status| status.success())
}
