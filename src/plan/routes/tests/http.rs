//! Ingresses, the HTTP options of lines and Services, and allow lists.

use super::*;

impl Cluster {
    /// Each path is a prefix, and leads to port 1 of the Service `x`.
    fn ingress(&mut self, name: &str, annotations: &Value, tls: &Value, paths: &[&str]) -> &mut Self {
        let backend = json!({"service": {"name": "x", "port": {"number": 1}}});
        let path = |path| json!({"path": path, "pathType": "ImplementationSpecific", "backend": backend});
        let rules = json!([{"http": {"paths": paths.iter().map(path).collect::<Value>()}}]);
        let spec = json!({"ingressClassName": "tailport", "tls": tls, "rules": rules});
        let ingress = from_value(json!({"metadata": metadata(name, 0, annotations), "spec": spec})).unwrap();
        self.ingresses.insert(name.into(), Arc::new(ingress));
        self
    }

    /// Each route, with what it does and whom it admits.
    fn served(&self) -> Vec<String> {
        let describe = |name: &str, route: &Route| {
            let mode = if route.spec.is_redirect() { "redirect" } else { route.spec.listeners[0].protocol.name() };
            let audience = match &route.access.audience {
                Audience::Tailnet => String::new(),
                Audience::Internet => " Funnel".to_owned(),
                Audience::Only(list) => format!(" [{}]", list.iter().map(ToString::to_string).collect::<String>()),
            };
            format!("{name}:{} {mode}{audience}", route.key)
        };
        self.hosts.iter().flat_map(|(name, host)| host.routes.iter().map(|route| describe(name, route))).collect()
    }

    #[track_caller]
    fn expect_served(&mut self, routes: &[&str], problem: &str) {
        self.reconcile();
        assert_eq!(self.served(), routes, "{:#?}", self.problems);
        assert_eq!(self.problems.is_empty(), problem.is_empty(), "{:#?}", self.problems);
        assert!(self.problems.concat().contains(problem), "{:#?}", self.problems);
    }
}

#[test]
fn an_ingress_gets_its_name_and_its_ports() {
    let tls = json!([{"hosts": ["app.example.com"]}]);
    for (annotations, tls, routes, problem) in [
        (json!({}), &Value::Null, &["a-my-web-ingress:80 /* HTTP", "a-my-web-ingress:443 /* HTTPS"][..], ""),
        (json!({}), &tls, &["app:80 /* redirect", "app:443 /* HTTPS"], ""),
        (json!({"hostname": "Shop", "http": " Serve "}), &tls, &["shop:80 /* HTTP", "shop:443 /* HTTPS"], ""),
        (json!({"http": "off"}), &json!([{"hosts": ["*.a.test"]}]), &["a-my-web-ingress:443 /* HTTPS"], ""),
        (json!({"http": "of"}), &tls, &[], "serve, redirect or off"),
        (json!({"htp": "off"}), &tls, &[], "did you mean tailport.dev/http?"),
        (json!({"funnel": "true"}), &tls, &["app:80 /* redirect"], "spec.allowFunnel"),
        (json!({"funnel": "true", "allow": "tag:a", "http": "off"}), &tls, &[], "remove one of the two"),
        (json!({"ingress.kubernetes.io/whitelist-source-range": "10.0.0.0/8"}), &tls, &[], "a protection"),
        (
            json!({"nginx.ingress.kubernetes.io/referrer-policy": "origin", "http": "off"}),
            &tls,
            &["app:443 /* HTTPS"],
            "no such annotation",
        ),
        (json!({"traefik.ingress.kubernetes.io/router.middlewares": "sso"}), &tls, &[], "a protection"),
        (json!({"alb.ingress.kubernetes.io/auth-type": "none", "http": "off"}), &tls, &["app:443 /* HTTPS"], ""),
        (json!({"http": "off"}), &json!([{"secretName": "b/theirs"}]), &[], "has a namespace"),
    ] {
        Cluster::default().ingress("a/my.web", &annotations, tls, &["/"]).expect_served(routes, problem);
    }
    let mut cluster = Cluster::default();
    cluster.ingress("a/web", &json!({"http": "off"}), &tls, &["/a/(.*)", "/b/"]);
    cluster.expect_served(&["app:443 /b/* HTTPS"], "use-regex");
}

#[test]
fn a_near_miss_of_an_option_closes_the_line_and_keeps_its_host() {
    for value in ["x:1::HTPS", "x:1:HTTPS", "x:1::HTTPS:PROXY", "x:1::https2", "x:1::TSL", "x:1::SSL", "x:1:::HTTP"] {
        let mut cluster = Cluster::default();
        cluster.lines("a/lines", 0, &json!({"web.1": " X:1:: hTTps\r\n"})).expect_served(&["web:1 HTTPS"], "");
        cluster.lines("a/lines", 0, &json!({"web.1": value})).expect_served(&[], "closed");
        cluster.lines("a/lines", 0, &json!({"web.1": "x:1::other"})).expect_served(&["web:1 TCP"], "is ignored");
        cluster.lines("a/lines", 0, &json!({"web.1": value})).expect_served(&["web:1 TCP []"], "closed");
    }
}

#[test]
fn the_most_specific_allow_list_applies_and_a_bad_one_admits_nobody() {
    let lines = json!({"db.1": "x:1", "db.2": "x:1", "web.1": "x:1"});
    let lists = json!({"allow": "tag:a", "allow.tailport.dev/DB": "tag:b", "allow.tailport.dev/db.2": "tag:c"});
    for (annotations, audiences, problem) in [
        (lists, [" [tag:b]", " [tag:c]", " [tag:a]"], ""),
        (json!({"allow": "tag:a", "allow.tailport.dev/db.2": " "}), [" [tag:a]", " []", " [tag:a]"], "is empty"),
        (json!({"alow": "tag:a"}), [" []"; 3], "did you mean"),
        (json!({"tailport.io/allow": "tag:a"}), [" []"; 3], "did you mean"),
        (json!({"allowed.tailport.dev/db": "tag:a"}), [" []", " []", ""], "did you mean"),
        (json!({"allow.tailport.dev/db.sql": "tag:a"}), [" []", " []", ""], "no port"),
        (json!({"allow.tailport.dev/dc": "tag:a"}), [""; 3], "protects nothing"),
        (json!({"allow": "tag:a", "tags": "no tag"}), [" [tag:a]"; 3], "last good route"),
    ] {
        let mut cluster = Cluster::default();
        cluster.lines("a/lines", 0, &lines).reconcile().config_map("a/lines", 0, &annotations, &lines);
        let routes: Vec<_> =
            ["db:1", "db:2", "web:1"].iter().zip(audiences).map(|(at, who)| format!("{at} TCP{who}")).collect();
        cluster.expect_served(&routes.iter().map(String::as_str).collect::<Vec<_>>(), problem);
    }
}

#[test]
fn a_services_https_port_is_never_also_forwarded_as_tcp() {
    for (annotations, routes, problem) in [
        (json!({"https": "1"}), &["a-x:80 redirect", "a-x:443 HTTPS"][..], ""),
        (json!({"https": "1", "expose": "true", "http": "off"}), &["a-x:2 TCP", "a-x:443 HTTPS"], ""),
        (json!({"https": "3", "expose": "true"}), &[], "has no port 3"),
        (json!({"htps": "1", "expose": "true"}), &[], "did you mean tailport.dev/https?"),
        (json!({"Allow": "tag:a", "expose": "true"}), &[], "did you mean tailport.dev/allow?"),
    ] {
        Cluster::default().service("a/x", &annotations).expect_served(routes, problem);
    }
}

#[test]
fn only_one_namespace_has_rules_on_a_port_of_the_shared_host() {
    let (mut cluster, shared) = (Cluster::default(), json!({"hostname": "cluster", "http": "off"}));
    cluster.ingress("a/one", &shared, &Value::Null, &["/a"]).lines("a/lines", 0, &json!({"443": "y:1::HTTPS"}));
    let routes = ["cluster:443 /a/* HTTPS", "cluster:443 HTTPS"];
    cluster.expect_served(&routes, "");
    cluster.ingress("b/two", &shared, &Value::Null, &["/b"]).expect_served(&routes, "b/two PortTaken");
    let restricted = json!({"hostname": "cluster", "http": "off", "allow": "tag:a"});
    cluster.ingress("b/two", &restricted, &Value::Null, &["/b"]).expect_served(&routes, "b/two PortTaken");
    cluster.lines("a/plain", 9, &json!({"443": "y:1::HTTP"})).expect_served(&routes, "a/plain PortTaken");
}
