//! The security group's name and the way to sign in. Helm values come first, and `azure.json` fills the gaps.

use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LoginMethod {
    #[default]
    Auto,
    WorkloadIdentity,
    ManagedIdentity,
    ClientSecret,
}

/// An empty string means that the setting was left out.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Settings {
    subscription_id: String,
    resource_group: String,
    security_group_name: String,
    auth: LoginMethod,
    pub(super) tenant_id: String,
    pub(super) client_id: String,
    #[serde(skip)]
    pub(super) client_secret: SecretString,
    pub(super) resource_manager_endpoint: String,
    pub(super) authority_host: String,
    pub(super) metadata_endpoint: String,
}

impl Settings {
    /// Fills the gaps from a Secret's `azure.json` and `client_secret`, and then from the cloud's defaults.
    pub fn completed(mut self, azure_json: Option<&str>, client_secret: Option<&str>) -> Result<Self, String> {
        let parsed = azure_json.map(|text| serde_json::from_str(text.trim_start_matches('\u{feff}')));
        let file: Value = parsed
            .transpose()
            .map_err(|error| format!("azure.json is not JSON, at line {}", error.line()))?
            .unwrap_or_default();
        // AKS writes "msi" where there is no service principal.
        let text = |key: &str| file[key].as_str().map(str::trim).filter(|value| !value.is_empty() && *value != "msi");
        if self.auth == LoginMethod::Auto && client_secret.is_none() {
            if file["useFederatedWorkloadIdentityExtension"] == true {
                self.auth = LoginMethod::WorkloadIdentity;
            } else if file["useManagedIdentityExtension"] == true {
                self.auth = LoginMethod::ManagedIdentity;
            }
        }
        let (manager, authority) = match text("cloud").unwrap_or_default().to_ascii_lowercase().as_str() {
            "azureusgovernmentcloud" | "azureusgovernment" => {
                ("https://management.usgovcloudapi.net", "https://login.microsoftonline.us")
            }
            "azurechinacloud" => ("https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn"),
            _ => ("https://management.azure.com", "https://login.microsoftonline.com"),
        };
        let client_id =
            text(if self.auth == LoginMethod::ManagedIdentity { "userAssignedIdentityID" } else { "aadClientId" });
        for (setting, fallback) in [
            (&mut self.subscription_id, text("subscriptionId")),
            (&mut self.resource_group, text("securityGroupResourceGroup").or(text("resourceGroup"))),
            (&mut self.security_group_name, text("securityGroupName")),
            (&mut self.tenant_id, text("tenantId")),
            (&mut self.client_id, client_id),
            (&mut self.resource_manager_endpoint, text("resourceManagerEndpoint").or(Some(manager))),
            (&mut self.authority_host, Some(authority)),
            (&mut self.metadata_endpoint, Some("http://169.254.169.254")),
        ] {
            let given = Some(setting.trim()).filter(|value| !value.is_empty());
            *setting = String::from(given.or(fallback).unwrap_or_default().trim_end_matches('/'));
        }
        self.client_secret = client_secret.map(str::trim).or(text("aadClientSecret")).unwrap_or_default().into();
        Ok(self)
    }

    pub(super) fn method(&self) -> LoginMethod {
        match self.auth {
            LoginMethod::Auto if !self.client_secret.expose_secret().is_empty() => LoginMethod::ClientSecret,
            LoginMethod::Auto if !self.tenant_id.is_empty() && !self.client_id.is_empty() => {
                LoginMethod::WorkloadIdentity
            }
            LoginMethod::Auto => LoginMethod::ManagedIdentity,
            chosen => chosen,
        }
    }

    pub(super) fn group_url(&self) -> Result<Url, String> {
        let (subscription, group, name) = (&self.subscription_id, &self.resource_group, &self.security_group_name);
        let required = [("subscriptionId", subscription), ("resourceGroup", group), ("securityGroupName", name)];
        if let Some((missing, _)) = required.iter().find(|(_, value)| value.is_empty()) {
            return Err(format!("azure.{missing} is not set; set it, or give azure.json in the Secret azure.secret"));
        }
        let path = [
            "subscriptions",
            subscription,
            "resourceGroups",
            group,
            "providers",
            "Microsoft.Network",
            "networkSecurityGroups",
            name,
        ];
        url_of(&self.resource_manager_endpoint, &path)
    }
}

pub(super) fn url_of(base: &str, path: &[&str]) -> Result<Url, String> {
    let mut url = Url::parse(base).map_err(|_| format!("{base} is not a URL"))?;
    url.path_segments_mut().map_err(|()| format!("{base} is not a URL"))?.pop_if_empty().extend(path);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aks_file_in_a_sovereign_cloud_gives_everything() {
        let file = r#"{"cloud": "AzureChinaCloud", "subscriptionId": "s", "resourceGroup": "g", "securityGroupName": "n/x", "tenantId": "t",
            "aadClientId": "msi", "aadClientSecret": "msi", "useManagedIdentityExtension": true, "userAssignedIdentityID": "id"}"#;
        let settings =
            Settings { resource_group: "mine".into(), ..Settings::default() }.completed(Some(file), None).unwrap();
        assert_eq!((settings.method(), settings.client_id.as_str()), (LoginMethod::ManagedIdentity, "id"));
        let url = "https://management.chinacloudapi.cn/subscriptions/s/resourceGroups/mine/providers/Microsoft.Network/networkSecurityGroups/n%2Fx";
        assert_eq!(settings.group_url().unwrap().as_str(), url);
        assert!(
            Settings::default()
                .completed(None, None)
                .unwrap()
                .group_url()
                .unwrap_err()
                .contains("azure.subscriptionId")
        );
    }
}
