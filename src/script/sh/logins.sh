# shellcheck shell=bash
# The user's settings and logins, of which a private home or a container gets copies. A link would
# let a task that logs in anew write over the real file.

# Sets `logins` to paths below a home, and `originals` to the real files.
find_logins() {
  local path config=${XDG_CONFIG_HOME:-$HOME/.config}
  logins=() originals=()
  for path in "$HOME"/.{netrc,gitconfig*,git-credentials,pip/pip.conf,pypirc,condarc,mambarc,conda/.condarc,npmrc,curlrc,wgetrc} \
    "$HOME"/.{aws/{config,credentials,sso/cache/*},s3cfg,boto,azure/{config,*.json},oci/{config,*.pem},kube/config,docker/config.json} \
    "$HOME"/.{apptainer/{docker-config.json,remote.yaml},kaggle/kaggle.json,comet.config,databrickscfg,mlflow/credentials,ngc/config} \
    "$HOME"/.{local/share/uv/credentials/*.toml,lmod.d/*,cargo/config.toml,rustup/settings.toml}; do
    [[ ! -f $path ]] || logins+=("${path#"$HOME"/}") originals+=("$path")
  done
  for path in "$config"/{git/*,pip/pip.conf,uv/uv.toml,conda/{.,}condarc,pypoetry/*.toml,rclone/rclone.conf,gh/*.yml,wandb/settings} \
    "$config"/{enroot/.credentials,lmod/*,gcloud/{*.json,*.db,active_config,configurations/*,legacy_credentials/*/{*.json,.boto}}}; do
    [[ ! -f $path ]] || logins+=(".config/${path#"$config"/}") originals+=("$path")
  done
  # Its usual place is in the cache, which is shared.
  path=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
  [[ ! -f $path ]] || logins+=(.config/huggingface/token) originals+=("$path")
}
