//! The reasons of conditions, Events and findings.

use std::fmt;

use serde::Serialize;

/// What a reason means for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Ok,
    /// It does not work yet, and should soon without the user's help.
    Waiting,
    /// It works, but the user should check something.
    Warning,
    /// Something that the user wrote has no effect, but no route is refused because of it.
    Ignored,
    Error,
}

/// One link in the chain that `tailport doctor` checks. Each link depends on the links before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    Crds,
    Operator,
    Credentials,
    Tags,
    Group,
    Entry,
    Key,
    Device,
    Name,
    Certificate,
    Routes,
    Backend,
    Access,
    Path,
}

impl Link {
    pub fn is_about_a_host(self) -> bool {
        ![Self::Crds, Self::Operator, Self::Credentials, Self::Group].contains(&self)
    }
}

/// Declares `Reason` from rows of the form `Name: Severity, Link;`.
macro_rules! reasons {
    ($($name:ident: $severity:ident, $link:ident;)*) => {
        /// Users match on a variant's name in scripts and alerts, so a released variant is never renamed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
        pub enum Reason {
            $($name,)*
        }

        impl Reason {
            pub fn from_name(name: &str) -> Self {
                match name {
                    $(stringify!($name) => Self::$name,)*
                    _ => Self::Unknown,
                }
            }

            fn row(self) -> (&'static str, Severity, Link) {
                match self {
                    $(Self::$name => (stringify!($name), Severity::$severity, Link::$link),)*
                }
            }
        }
    };
}

reasons! {
    // An entry of a ConfigMap, a Service or an Ingress.
    InvalidEntry: Error, Entry;
    InvalidAnnotation: Error, Entry;
    UnsupportedProtocol: Error, Entry;
    UnsupportedProtection: Error, Entry;
    UnsuitableService: Error, Entry;
    NotAllowed: Error, Entry;
    BypassesIdentity: Error, Entry;
    GroupNotFound: Error, Entry;
    ClassNotFound: Error, Entry;
    NotConverted: Error, Entry;
    HostTaken: Error, Entry;
    HostDisagrees: Error, Entry;
    DNSNameTaken: Error, Entry;
    InvalidDomain: Error, Entry;
    OutsideDomains: Warning, Entry;
    NotRenamed: Error, Entry;
    NoClusterRecord: Warning, Entry;
    PortTaken: Error, Entry;
    LimitReached: Error, Entry;
    ProxyTooOld: Error, Entry;
    NotMirrored: Error, Entry;
    RecordTaken: Error, Entry;
    TooManyProblems: Error, Entry;
    HostNotWritten: Error, Entry;
    NamespaceUnreadable: Error, Operator;
    Refused: Error, Entry;
    UnknownAnnotation: Ignored, Entry;
    IgnoredOption: Warning, Entry;
    TargetPortIgnored: Warning, Entry;
    NoTailnetAddress: Error, Entry;
    NoMainIngress: Error, Entry;
    NameOnTwoHosts: Warning, Entry;
    PathRestricted: Ok, Entry;
    PortsLeftClosed: Ok, Entry;
    Funnel: Ok, Entry;
    NodePortsOpen: Warning, Entry;
    NodePortsReleased: Ok, Entry;
    Pending: Waiting, Entry;
    Planned: Ok, Entry;
    NoRecentEvent: Ok, Entry;

    // A Connector.
    InvalidRoute: Error, Entry;
    ServiceRangesUnknown: Error, Entry;
    RoutesNotAdvertised: Waiting, Routes;
    RoutesNotApproved: Error, Routes;
    RoutesApproved: Ok, Routes;
    ApprovalRevoked: Error, Routes;
    RoutesOverlap: Error, Routes;
    SplitDNSSet: Ok, Routes;
    SplitDNSMissing: Warning, Routes;
    NoDomains: Error, Routes;

    // A PeerRelay.
    RelayNotListening: Error, Routes;
    LoadBalancerPending: Waiting, Routes;
    LoadBalancerRefused: Error, Routes;

    // The reasons that Gateway API names.
    Accepted: Ok, Entry;
    Programmed: Ok, Entry;
    ResolvedRefs: Ok, Entry;
    NoConflicts: Ok, Entry;
    InvalidParameters: Error, Entry;
    UnsupportedAddress: Error, Entry;
    UnsupportedValue: Error, Entry;
    ListenersNotValid: Error, Entry;
    ParentNotAccepted: Error, Entry;
    PortUnavailable: Error, Entry;
    ProtocolConflict: Error, Entry;
    HostnameConflict: Error, Entry;
    InvalidRouteKinds: Error, Entry;
    NoMatchingParent: Error, Entry;
    NoMatchingListenerHostname: Error, Entry;
    NotAllowedByListeners: Error, Entry;
    RefNotPermitted: Error, Entry;
    InvalidKind: Error, Entry;
    Conflicted: Error, Entry;
    InvalidCertificateRef: Error, Certificate;
    BackendNotFound: Error, Backend;
    InvalidCACertificateRef: Error, Backend;
    NoValidCACertificate: Error, Backend;
    InvalidCACertificateKind: Error, Certificate;
    InvalidClientCertificateRef: Error, Backend;
    ListenersNotResolved: Error, Entry;
    ConfigurationChanged: Warning, Certificate;

    // A route's certificate.
    NoCertificate: Error, Certificate;
    InvalidCertificate: Error, Certificate;
    CertificateMismatch: Error, Certificate;
    RenewalFailed: Warning, Certificate;
    CertificateRateLimited: Error, Certificate;
    CertificatePending: Waiting, Certificate;

    // A route's backend.
    Serving: Ok, Backend;
    Degraded: Warning, Backend;
    ServiceNotFound: Error, Backend;
    StatefulSetNotFound: Error, Backend;
    PortNotFound: Error, Backend;
    NoEndpoints: Error, Backend;
    NoBackend: Error, Backend;
    DialFailed: Error, Backend;
    TargetUnreachable: Error, Backend;
    InvalidSecret: Error, Backend;
    SecretPending: Waiting, Backend;
    FunnelUnavailable: Error, Backend;

    // The control server and the credentials.
    Connected: Ok, Credentials;
    ControlServerOutdated: Warning, Credentials;
    AuthKeyOnly: Warning, Credentials;
    CredentialsMissing: Error, Credentials;
    CredentialsInvalid: Error, Credentials;
    CredentialsRejected: Error, Credentials;
    PermissionMissing: Error, Credentials;
    ControlPlaneUnavailable: Error, Credentials;
    APINotFound: Error, Credentials;
    TagsRefused: Error, Tags;
    DeviceRetagged: Ok, Tags;

    // A ProxyGroup and its ProxyClass.
    Available: Ok, Group;
    Valid: Ok, Group;
    RollingOut: Waiting, Group;
    CheckingCredentials: Waiting, Group;
    Deleting: Waiting, Group;
    FieldsIgnored: Warning, Group;
    NoMemoryLimit: Warning, Group;
    NoServiceMonitor: Warning, Group;
    HostsMissing: Error, Group;
    WorkloadFailed: Error, Group;
    ImpersonationNotAllowed: Error, Group;
    ProxyClassNotFound: Error, Group;
    ProxyClassInvalid: Error, Group;
    Invalid: Error, Group;

    // A host's auth key and identity.
    Synced: Ok, Key;
    Limited: Ok, Key;
    KeyIssued: Ok, Key;
    NoneWaiting: Ok, Key;
    IdentityRestored: Ok, Key;
    DeviceDeleted: Ok, Key;
    RateLimited: Warning, Key;
    KeyRateLimited: Error, Key;
    RequestRefused: Error, Key;
    KubernetesError: Error, Key;
    ForeignSecret: Error, Key;
    IdentityTooNew: Error, Key;
    IdentityMissing: Error, Key;
    IdentityNotSaved: Error, Key;
    IdentityNotOwned: Error, Key;
    IdentityRejected: Error, Key;
    DeviceUnconfirmed: Error, Key;
    DevicesVanished: Error, Key;

    // A host's device and its name.
    WaitingForKey: Waiting, Device;
    Connecting: Waiting, Device;
    NoReplica: Error, Device;
    Unclaimed: Error, Device;
    LoginRefused: Error, Device;
    NeedsApproval: Error, Device;
    NeedsSignature: Error, Device;
    MemoryLimit: Error, Device;
    ProxyFailed: Error, Device;
    SpecNotLoaded: Error, Device;
    NameTaken: Error, Name;
    DeviceRenamed: Ok, Name;

    // A host that is a Tailscale Service.
    Published: Ok, Name;
    ServiceDeleted: Ok, Name;
    ServicesUnavailable: Error, Credentials;

    NoPeerAllowed: Warning, Access;
    // Direct paths.
    Assigned: Ok, Path;
    NoRelay: Warning, Path;
    PortsExhausted: Warning, Path;
    PortsOverlap: Warning, Path;
    NodePortsExhausted: Warning, Path;
    NodePortRefused: Warning, Path;
    NoNodes: Warning, Path;
    NoSecurityRule: Warning, Path;
    NoFreePriority: Warning, Path;
    SecurityRuleFailed: Warning, Path;

    // Files that a command reads or writes.
    InvalidFile: Error, Entry;
    InvalidObject: Error, Entry;
    LeftOut: Error, Entry;
    NotRead: Warning, Entry;
    NotMain: Warning, Entry;
    NotMigrated: Warning, Entry;
    DiffersFromNginx: Warning, Entry;
    Replaced: Warning, Entry;
    NamespaceNotFound: Warning, Entry;

    // A reason that only another release knows.
    Unknown: Error, Device;
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn severity(self) -> Severity {
        self.row().1
    }

    pub fn link(self) -> Link {
        self.row().2
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
