//! Installing the chart.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{Lab, NAMESPACE, Run, eventually, tools};

impl Lab {
    /// Installs or upgrades the release with the lab's tailnet and Helm's `--set` arguments, and waits for its pods.
    pub fn install(&self, set: &[impl AsRef<str>]) -> Result<String> {
        let notes = self.apply_chart(&tools::repository().join("deploy/chart"), set)?;
        self.wait_for_rollout()?;
        Ok(notes)
    }

    /// Like `install`, but for any chart, and without waiting for the pods.
    pub fn apply_chart(&self, chart: &Path, set: &[impl AsRef<str>]) -> Result<String> {
        let values = json!({"loginServer": self.tailnet.login_server, "credentials": self.tailnet.credentials});
        self.command("helm")
            .args(["upgrade", "--install", "tailport", "--namespace", NAMESPACE])
            .arg(chart)
            .args(["--values", &self.sandbox.write("values.json", values.to_string())?])
            .args(set.iter().flat_map(|setting| ["--set", setting.as_ref()]))
            .run()
    }

    pub fn uninstall(&self) -> Result<()> {
        // A proxy drains for longer than its Role exists.
        self.sandbox.expect_warnings(&["is forbidden", "error=Unauthorized"])?;
        self.command("helm").args(["uninstall", "tailport", "--namespace", NAMESPACE]).run().map(drop)
    }

    /// Waits until the operator and every group have all their pods ready and up to date.
    pub fn wait_for_rollout(&self) -> Result<()> {
        eventually("the operator and the proxies are ready", || {
            let mut workloads = vec![self.kube.get("Deployment", &format!("{NAMESPACE}/tailport"))?];
            for group in self.kube.list("ProxyGroup", "")? {
                let name = group["metadata"]["name"].as_str().unwrap_or_default();
                ensure!(group["status"]["observedGeneration"] == group["metadata"]["generation"], "{group}");
                workloads.push(self.kube.get("StatefulSet", &format!("{NAMESPACE}/tailport-{name}"))?);
            }
            for workload in workloads {
                let (status, wanted) = (&workload["status"], workload["spec"]["replicas"].as_u64());
                let counts =
                    ["replicas", "readyReplicas", "updatedReplicas"].map(|count| status[count].as_u64().or(Some(0)));
                let current = status["observedGeneration"] == workload["metadata"]["generation"];
                ensure!(current && counts == [wanted; 3], "{} has {status}", workload["metadata"]["name"]);
            }
            Ok(())
        })
    }
}
