//! The keywords of ssh_config(5), old ones included, so that only a slip gets a warning.

const ALL: &str = "Host Match Include AddKeysToAgent AddressFamily BatchMode BindAddress \
    BindInterface CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname \
    CanonicalizeMaxDots CanonicalizePermittedCNAMEs CASignatureAlgorithms CertificateFile \
    ChallengeResponseAuthentication ChannelTimeout CheckHostIP Cipher Ciphers ClearAllForwardings \
    Compression CompressionLevel ConnectionAttempts ConnectTimeout ControlMaster ControlPath \
    ControlPersist DynamicForward EnableEscapeCommandline EnableSSHKeysign EscapeChar \
    ExitOnForwardFailure FingerprintHash ForkAfterAuthentication ForwardAgent ForwardX11 \
    ForwardX11Timeout ForwardX11Trusted GatewayPorts GlobalKnownHostsFile GSSAPIAuthentication \
    GSSAPIClientIdentity GSSAPIDelegateCredentials GSSAPIKexAlgorithms GSSAPIKeyExchange \
    GSSAPIRenewalForcesRekey GSSAPIServerIdentity GSSAPITrustDns HashKnownHosts \
    HostbasedAcceptedAlgorithms HostbasedAuthentication HostbasedKeyTypes HostKeyAlgorithms \
    HostKeyAlias HostName IdentitiesOnly IdentityAgent IdentityFile IgnoreUnknown IPQoS \
    KbdInteractiveAuthentication KbdInteractiveDevices KeepAlive KexAlgorithms KnownHostsCommand \
    LocalCommand LocalForward LogLevel LogVerbose MACs NoHostAuthenticationForLocalhost \
    NumberOfPasswordPrompts ObscureKeystrokeTiming PasswordAuthentication PermitLocalCommand \
    PermitRemoteOpen PKCS11Provider Port PreferredAuthentications Protocol ProxyCommand ProxyJump \
    ProxyUseFdpass PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes PubkeyAuthentication \
    RefuseConnection RekeyLimit RemoteCommand RemoteForward RequestTTY RequiredRSASize \
    RevokedHostKeys RSAAuthentication SecurityKeyProvider SendEnv ServerAliveCountMax \
    ServerAliveInterval SessionType SetEnv StdinNull StreamLocalBindMask StreamLocalBindUnlink \
    StrictHostKeyChecking SyslogFacility Tag TCPKeepAlive Tunnel TunnelDevice UpdateHostKeys \
    UseKeychain User UseRoaming UserKnownHostsFile VerifyHostKeyDNS VersionAddendum VisualHostKey \
    WarnWeakCrypto XAuthLocation";

pub fn all() -> impl Iterator<Item = &'static str> {
    ALL.split_whitespace()
}
