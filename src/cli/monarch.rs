//! `apply module.attribute`, which is Monarch's to carry out.

use std::path::Path;

use crate::base::error::{Error, Result};
use crate::base::{shell, spawn};

/// Whether a word names an object in a Python module, and no file.
pub fn is_job(word: &str) -> bool {
    word.contains(['.', ':'])
        && word.split(['.', ':']).all(shell::is_identifier)
        && !Path::new(word).exists()
        && ![".py", ".json", ".toml", ".txt", ".sh", ".sbatch"]
            .iter()
            .any(|own| word.ends_with(own))
}

/// Returns only if Monarch cannot take this process's place.
pub fn apply(job: &str) -> Result<u8> {
    let is_own = |word: &String| ["apply", "-y", "--yes", "--", job].contains(&word.as_str());
    if let Some(flag) = std::env::args().skip(1).find(|word| !is_own(word)) {
        let flag = flag.split('=').next().unwrap_or_default();
        return Err(Error::usage(format!("`{job}` is a Monarch job, which takes no {flag}"))
            .hint("give its resources, name and variables to its TowlineJob"));
    }
    // The wheel's extra installs both side by side, in an environment that may not be active.
    let beside = std::env::current_exe().map(|tow| tow.with_file_name("monarch"));
    for program in [Path::new("monarch")].into_iter().chain(beside.as_deref()) {
        spawn::replace_self(program, &["apply", &job.replace(':', ".")])?;
    }
    Err(Error::usage(format!(
        "`{job}` looks like a Monarch job, and `monarch` is not installed; nothing was submitted"
    ))
    .hint("`pip install torchmonarch` lets tow hand it to `monarch apply`; or give a task file with `meshes:`"))
}
