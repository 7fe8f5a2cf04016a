use serde_json::json;

use super::*;

fn stored(fields: &Value) -> Value {
    let mut route = json!({"protocol": "TCP", "port": 80, "source": "ConfigMap a/b.c", "backend": "a/web:http"});
    route.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    route
}

fn written(routes: &[Route]) -> Value {
    serialize(routes, serde_json::value::Serializer).unwrap()
}

fn in_this_format(routes: &[Route]) -> Vec<Route> {
    routes.iter().map(|route| Route { earlier_form: None, ..route.clone() }).collect()
}

#[test]
fn the_first_format_is_kept_as_it_is_and_means_the_same_once_converted() {
    let http = json!({"host": "*.a.test", "pathPrefix": "/", "appCapabilities": ["a.test/x"], "appProtocol": "h2c"});
    let tls = json!({"secrets": ["own"], "names": ["b.a.test"], "optional": true});
    let all = json!([
        stored(&json!({"addresses": ["10.0.0.1:80", "[fd00::1]:80"], "proxyProtocol": "v2"})),
        stored(&json!({"addresses": ["10.0.0.1:80"], "allowedClients": ["100.64.0.1/24", "fd7a::/48"]})),
        stored(&json!({"externalName": "db.example.com:5432", "protocol": "UDP", "source": "Service a/db"})),
        stored(&json!({"problem": "Service a/web does not exist", "backend": "a/db-0.web:80"})),
        stored(&json!({"apiServer": "noauth", "source": "ProxyGroup kube", "backend": "the Kubernetes API"})),
        stored(&json!({"guarded": {"addresses": ["10.0.0.1:80"], "allow": ["tag:ci", "*@example.com"]}})),
        stored(&json!({"guarded": {"addresses": ["10.0.0.1:80"], "allow": []}})),
        stored(&json!({"guarded": {"addresses": ["10.0.0.1:80"], "tls": tls, "http": http, "funnel": true}})),
        stored(&json!({"guarded": {"http": {"exactPath": "/a/", "redirect": true, "appProtocol": "http"}}})),
    ]);
    let routes = deserialize(&all).unwrap();
    assert!(routes.iter().map(Route::is_open).eq([true, true, true, false, true, true, false, true, true]));
    assert_eq!(written(&routes), all);

    let converted = in_this_format(&routes);
    assert_eq!(deserialize(written(&converted)).unwrap(), converted);
    // These are where a proxy of the first format would look for a backend.
    for route in written(&converted).as_array().unwrap() {
        assert!(["addresses", "externalName", "apiServer", "guarded"].iter().all(|field| route[field].is_null()));
    }
}

#[test]
fn an_allow_list_is_stored_once() {
    let route = |port| stored(&json!({"port": port, "guarded": {"allow": ["ada@example.com"]}}));
    let routes = in_this_format(&deserialize(json!([route(1), route(2), route(3)])).unwrap());
    assert_eq!(written(&routes).to_string().matches("ada@example.com").count(), 1);
    assert_eq!(deserialize(written(&routes)).unwrap(), routes);
}

#[test]
fn a_route_that_cannot_be_read_closes_its_port_and_no_other() {
    let [same_port, other_port] = [80, 81].map(|port| stored(&json!({"port": port, "addresses": ["10.0.0.1:80"]})));
    let mut later = written(&in_this_format(&deserialize(json!([same_port])).unwrap()))[0].take();
    later["format"] = json!(FORMAT + 1);
    for damage in [
        later,
        json!({"format": FORMAT}),
        json!({"format": FORMAT, "spec": {"access": {"asRoute": 7}, "port": {}}}),
        json!({"allowedClients": ["nobody"]}),
        json!({"guarded": {"allow": ["nobody"]}}),
        json!({"guarded": {"gateway": {"listeners": 1, "backends": {}}}}),
        json!({"addresses": ["10.0.0.1"]}),
        json!({"externalName": "no-port"}),
        json!({"backend": "web"}),
        json!({"source": "Lamp a/b"}),
    ] {
        let read = deserialize(json!([same_port, stored(&damage), other_port])).unwrap();
        assert_eq!(read, deserialize(json!([other_port])).unwrap(), "{damage}");
    }
}
